"""Better instructions and examples for a team on any models, by GEPA, with blame and replay."""
