"""Each module's `files` gives the text of one interface, by path. A formatter lays it out."""
