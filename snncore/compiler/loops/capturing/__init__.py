"""Follows the `for` loops that Dynamo traces, so that it need not trace every step."""
