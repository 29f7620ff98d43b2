"""A party's home directory: keys, certificates, audit log and locks."""
