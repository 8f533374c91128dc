"""The conversions from each framework's dialect to linalg. They run in workers, and import no framework."""
