"""Loading dumps as people have them: folders, files and archives, under any names."""


class Unusable(Exception):
    """Nothing can be diagnosed from this input. The message names the fix."""
