-- The admin's cordon, and what the agent finds of its machine.
ALTER TABLE nodes ADD status json;

-- On the attempts of a gang's first replica: the address and port at which the others find it.
ALTER TABLE allocations ADD rendezvous text;
