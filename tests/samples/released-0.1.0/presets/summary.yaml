# The runs in the default folder.
paths: []
