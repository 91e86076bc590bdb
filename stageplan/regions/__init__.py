"""Regions: stretches of a model that are matched by their structure, and become one operator with its own kernel."""
