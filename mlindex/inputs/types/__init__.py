"""The types of fields, from the values that they hold."""
