"""A parser for the output of `madtun metrics`."""
import re


class Metrics:
    """The samples of one scrape."""

    def __init__(self, daemon):
        self.text = daemon.run_cli("metrics").stdout
        self.samples = [(name, dict(re.findall(r'(\w+)="([^"]*)"', labels)), float(value))
                        for name, labels, value
                        in re.findall(r"^madtun_(\w+)(\{.*\})? (\S+)$", self.text, re.M)]

    def get_values(self, name, **labels):
        """Returns the values of the samples of madtun_`name` that have `labels`."""
        return [value for sample_name, sample_labels, value in self.samples
                if sample_name == name and sample_labels.items() >= labels.items()]

    def __call__(self, name, **labels):
        value, = self.get_values(name, **labels)
        return value
