"""A file per family of ops: public function, validation and float64 definition, side by side."""
