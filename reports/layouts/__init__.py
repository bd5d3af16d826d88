"""From a record to a document, one file for each kind of report. Every sentence of a report is here."""
