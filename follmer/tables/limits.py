"""How large a table may be. Each limit lies above real use, and is refused at once when passed."""

MAX_COLUMNS = 20_000  # in a table that is read
MAX_RECORD = 1 << 24  # characters in one row of delimited text
MAX_CATEGORIES = 200_000  # distinct values of one categorical column
MAX_WIDTH = 100_000  # encoded features of one row
MAX_OUTPUT_COLUMNS = 16_384  # in a written table; a spreadsheet holds no more
ABSURD = 1e30  # from this size on, a number is taken for a placeholder or an overflow
