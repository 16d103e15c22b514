"""`foresight report`: runs -> one page, and its tables in three more formats."""
