"""Starts, joins, stops and watches a job's ranks."""
