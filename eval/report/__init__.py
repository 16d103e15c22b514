"""`foresight report` turns runs into one HTML page, and writes its tables in three more formats."""
