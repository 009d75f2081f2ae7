"""What turns reviews into a study: classifiers, plans, comparisons and the project table."""
