create table customers (id int primary key, name text not null);
create table orders (
  id bigint primary key,
  customer_id int not null references customers,
  total numeric(12, 2) not null,
  updated_at timestamptz not null default now()
);

insert into customers select n, 'Покупатель ' || n from generate_series(1, 1000) n;
insert into orders select n, 1 + n % 1000, n % 9973 / 4.0 from generate_series(1, 50000) n;
analyze;
