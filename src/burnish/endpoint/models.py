"""`/v1/models`, which OpenAI's and Anthropic's APIs both have. A session has one model."""

from burnish.endpoint.fields import Json


def describe_model(name: str) -> Json:
    """Describe a model with both OpenAI's and Anthropic's fields. The creation time is a dummy."""
    openai = {"object": "model", "created": 0, "owned_by": "burnish"}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return {"id": name, **openai, **anthropic, "lifecycle": "active"}


def list_models(name: str) -> Json:
    page = {"has_more": False, "first_id": name, "last_id": name}
    return {"object": "list", "data": [describe_model(name)], **page}
