"""A fleet without models, on which any router can be measured."""
