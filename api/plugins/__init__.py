"""Plugins that come with farhand. Each needs an extra, and loads only where it is asked for."""
