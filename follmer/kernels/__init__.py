"""The recurrence and the trainer on each back end. Nothing here imports the rest of follmer."""
