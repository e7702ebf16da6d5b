"""Tools for maintaining layersim. They are not part of the package."""
