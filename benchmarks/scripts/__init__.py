"""Peer implementations: each job as an experienced user would write it with standard libraries."""
