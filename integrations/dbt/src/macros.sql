{# Gives a table a B-tree index on each list of columns, unless it has indexes already. #}
{% macro tailrace_indexes(relation, indexes) %}
  {% if execute %}
    {% set name = relation.include(database=false) | string | replace("'", "''") %}
    {% if not run_query("select 1 from pg_index where indrelid = '" ~ name ~ "'::regclass").rows %}
      {% for columns in indexes %}
        create index on {{ relation }} using btree ({{ columns }});
      {% endfor %}
    {% endif %}
  {% endif %}
{% endmacro %}

{# Fails if a number or time column of `relation` has another type than in the first of `views` that has it, since an
   insert would round its values silently. An integer that is too large fails by itself. #}
{% macro tailrace_check_types(relation, views) %}
  {% if execute and is_incremental() %}
    {% set query %}
      select stored.attname::text, format_type(staged.atttypid, staged.atttypmod)
      from pg_attribute stored
      join (
        select distinct on (attname) attname, atttypid, atttypmod
        from (
          {% for view in views %}
            select attname, atttypid, atttypmod, {{ loop.index }} as precedence
            from pg_attribute
            where attrelid = '{{ view.include(database=false) | string | replace("'", "''") }}'::regclass
            {% if not loop.last %}union all{% endif %}
          {% endfor %}
        ) view_columns
        order by attname, precedence
      ) staged on staged.attname = stored.attname
      join pg_type stored_type on stored_type.oid = stored.atttypid
      join pg_type staged_type on staged_type.oid = staged.atttypid
      where stored.attrelid = '{{ relation.include(database=false) | string | replace("'", "''") }}'::regclass
        and stored_type.typcategory in ('N', 'D', 'T')
        and staged_type.typtype <> 'd'
        and not (stored_type.typname in ('int2', 'int4', 'int8') and staged_type.typname in ('int2', 'int4', 'int8'))
        and (stored.atttypid <> staged.atttypid or stored.atttypmod not in (-1, staged.atttypmod))
    {% endset %}
    {% for row in run_query(query).rows %}
      {{ exceptions.raise_compiler_error(
        "the column " ~ row[0] ~ " of " ~ relation ~ " must become " ~ row[1] ~ "; run dbt build --full-refresh"
      ) }}
    {% endfor %}
  {% endif %}
{% endmacro %}
