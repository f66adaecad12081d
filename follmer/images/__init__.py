"""Images as the response: a U-Net or the user's own module in place of the tables' small field."""
