-- Stores all of the records or none.

return store_records(1, 1, function() end) or 1
