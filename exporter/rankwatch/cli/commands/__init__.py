"""Each command's arguments and help. A command imports the code that does its work only when it
is called, so that ``run`` starts quickly."""
