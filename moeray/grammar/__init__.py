"""Structured output: llguidance, in a process of its own for each request.

A grammar is a program that a user wrote. It can overflow a stack or run for minutes, so none of
it runs in the engine's process. Only `compiler` and `matcher` belong to that process. The workers
import the other modules, which must stay quick to import.
"""
