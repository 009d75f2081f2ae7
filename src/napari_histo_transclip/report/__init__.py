"""What is written for a slide: tables, QuPath objects, pictures and the report."""
