"""`burnish report`: one HTML page with the status, curves, diagnoses and responses of runs."""

from typing import Any

JsonObject = dict[str, Any]
