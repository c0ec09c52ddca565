ALTER TABLE `rolltap`.activations ADD COLUMN IF NOT EXISTS weight_version LowCardinality(String) DEFAULT '';
