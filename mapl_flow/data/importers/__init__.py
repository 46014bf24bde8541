"""Chats, traces and feedback into the store."""
