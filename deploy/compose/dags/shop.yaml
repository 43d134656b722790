name: shop
source: shop
target: dwh
defaults:
  into: raw.{table}
tables:
  - from: public.customers
  - from: public.orders
    mode: merge
    cursor: updated_at
