-- The admin's cordon, and what the agent finds of its machine.
ALTER TABLE nodes ADD status jsonb;
