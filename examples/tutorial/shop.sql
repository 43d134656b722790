create schema магазин;

create table магазин.клиенты (
    код int primary key,
    имя varchar(50) not null,
    город text,
    изменён timestamptz not null default now()
);
comment on table магазин.клиенты is 'Покупатели';
insert into магазин.клиенты values (1, 'Анна Ёлкина', 'Тверь'), (2, 'Борис Щукин', 'Псков'), (3, 'Вера Юдина', 'Орёл');

create table магазин.заказы (номер int primary key, клиент int not null, сумма numeric(10, 2) not null);
insert into магазин.заказы values (101, 1, 1500), (102, 2, 249.9);
