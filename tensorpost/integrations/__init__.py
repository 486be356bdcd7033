"""Adapters for other frameworks, one module for each.

An adapter is a thin layer on tensorpost's public names, so it also shows how to write one of your
own. It keeps its framework's behaviour, and changes only how values are stored or moved. Importing
`tensorpost` imports none of these modules, and each imports its own framework.
"""
