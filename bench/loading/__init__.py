"""Reading other people's things: the Hub, tables, images, labels, modules and weights."""
