"""The rewards that go by a short name. Each is imported only when it is used."""

BUILTIN = {
    name: f"{__name__}.{place}"
    for name, place in {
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
