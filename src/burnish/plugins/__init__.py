"""Loading and calling the user's code: rewards, environments, tools and algorithm components.

To load it: `finding` and `options`. To call it: `arguments`, `awaiting`, `clock`, `results` and
`faults`. To send it to workers: `shipping` and `serialization`. To detect a change on resume:
`naming`, `fingerprint` and `static_analysis`.
"""
