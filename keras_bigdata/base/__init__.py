"""What every layer needs: errors, argument checks, row tables, nests, forks and atomic writes."""
