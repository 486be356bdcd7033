"""Moving bodies: providers, sources, the download loop and the lifetimes of references."""
