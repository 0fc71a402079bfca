"""Protocol V2 connections."""
