"""The Models page, whose cards the wizard uses too."""
