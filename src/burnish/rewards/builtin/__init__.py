"""The built-in rewards. Each one's module is imported only when a config names it."""

BUILTIN = {
    name: f"{__name__}.{target}"
    for name, target in {
        "math": "answers:Math",
        "exact": "answers:Exact",
        "choice": "choice:Choice",
        "regex": "answers:Regex",
        "gsm8k": "verl:Gsm8k",
        "dapo_math": "verl:DapoMath",
        "boxed_math": "verl:BoxedMath",
        "verl": "by_source:BySource",
        "json_schema": "forms:JsonSchema",
        "format": "forms:Format",
        "length": "forms:Length",
        "code": "code:Code",
        "reward_model": "model:RewardModel",
        "judge": "judge:Judge",
        "reasoning_gym": "gym:ReasoningGym",
    }.items()
}
"""Maps each name that a config may use to the `module:Class` that implements it."""
