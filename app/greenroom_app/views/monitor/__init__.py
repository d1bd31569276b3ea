"""The Monitor page, and its side panel beside the chat."""
