"""The shipped recipes. This file lets an editable install find them."""
