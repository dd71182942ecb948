"""Models written in the manners of public code bases, sharing nothing with the package."""
