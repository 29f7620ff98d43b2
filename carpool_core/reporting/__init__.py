"""HTML pages, SVG charts and maps for the reports and the console. They need no JavaScript or network."""
