"""Vision towers, and how their output enters the text model. Each family is one file."""
