"""Structured output: llguidance, in a process of its own for each request.

A grammar is a program that a user wrote. It can overflow a stack or run for minutes, so none of
it runs in the router. Only `matcher` is the router's, and the other modules stay quick to import.
"""
