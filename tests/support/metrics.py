from prometheus_client.parser import text_string_to_metric_families


def metrics_in(response):
    """A function that sums the samples with a name, and with any labels that it is given."""
    assert response.is_success, response.text
    samples = [sample for family in text_string_to_metric_families(response.text) for sample in family.samples]

    def total(name, **labels):
        found = [
            each.value for each in samples if each.name == f"muster_{name}" and labels.items() <= each.labels.items()
        ]
        assert found, f"there is no {name} with {labels}"
        return sum(found)

    return total
