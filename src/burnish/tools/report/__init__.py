"""`burnish report`: one offline HTML page with the curves, diagnoses and responses of runs."""
