"""kubectl, in a cluster's own context and namespace."""

import json
from dataclasses import dataclass
from typing import Any

from burnish.tools.cluster import programs
from burnish.tools.cluster.file import Cluster
from burnish.tools.cluster.manifests import LABEL, Object


@dataclass(frozen=True)
class Kubectl:
    cluster: Cluster

    @property
    def selector(self) -> str:
        """The flag for what Burnish has made."""
        return f"--selector={LABEL}={self.cluster.name}"

    def serves(self, resource: str) -> bool:
        group = f"--api-group={resource.partition('.')[2]}"
        return resource in self.call("api-resources", group, "--output=name").split()

    def get(self, kind: str, name: str) -> Any:
        """None if there is none."""
        found = self.call("get", kind, name, "--ignore-not-found", "--output=json")
        return json.loads(found or "null")

    def ours(self, kinds: str) -> list[Object]:
        return json.loads(self.call("get", kinds, self.selector, "--output=json"))["items"]

    def call(self, *arguments: str, given: str = "") -> str:
        return programs.call(self.command(*arguments), given)

    def command(self, *arguments: str) -> list[str]:
        settings = self.cluster.kubernetes
        context = [f"--context={settings.context}"] if settings.context else []
        return ["kubectl", *context, f"--namespace={settings.namespace}", *arguments]
