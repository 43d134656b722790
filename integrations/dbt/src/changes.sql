{%- if is_incremental() %},

changed as (
    select _row_key
    from (
        select _row_key, sum(is_wanted) as wanted_rows, sum(1 - is_wanted) as kept_rows
        from (
            select _row_key, _row_hash, 1 as is_wanted from wanted
            union all
            select _row_key, _row_hash, 0 from {{ this }}
        ) both_sides
        group by _row_key, _row_hash
    ) counted
    group by _row_key
    having bool_or(wanted_rows <> kept_rows)
)

-- dbt deletes only the keys that it inserts, so a key that has gone gets a row for the post-hook to remove.
select *, _row_hash is null as _deleted from changed left join wanted using (_row_key)
{%- else %}

select *, false as _deleted from wanted
{%- endif %}
