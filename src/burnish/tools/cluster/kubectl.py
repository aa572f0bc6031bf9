"""kubectl, in a cluster's own context and namespace."""

import json
from dataclasses import dataclass
from typing import Any

from burnish.tools.cluster import programs
from burnish.tools.cluster.file import Cluster
from burnish.tools.cluster.manifests import LABEL, Manifest


@dataclass(frozen=True)
class Kubectl:
    """Runs kubectl in the context and namespace that the cluster file names."""

    cluster: Cluster

    @property
    def selector(self) -> str:
        """The flag that selects the objects that Burnish created for this cluster."""
        return f"--selector={LABEL}={self.cluster.name}"

    def has_resource(self, resource: str) -> bool:
        """Return whether the API server knows a resource type, such as `rayclusters.ray.io`."""
        group = f"--api-group={resource.partition('.')[2]}"
        return resource in self.call("api-resources", group, "--output=name").split()

    def get(self, kind: str, name: str) -> Any:
        """Return an object as a dict, or None if it does not exist."""
        found = self.call("get", kind, name, "--ignore-not-found", "--output=json")
        return json.loads(found or "null")

    def list_owned(self, kinds: str) -> list[Manifest]:
        """List the objects of these comma-separated kinds that Burnish created for this cluster."""
        return json.loads(self.call("get", kinds, self.selector, "--output=json"))["items"]

    def call(self, *arguments: str, stdin: str = "") -> str:
        return programs.call(self.command(*arguments), stdin)

    def command(self, *arguments: str) -> list[str]:
        settings = self.cluster.kubernetes
        context = [f"--context={settings.context}"] if settings.context else []
        return ["kubectl", *context, f"--namespace={settings.namespace}", *arguments]
